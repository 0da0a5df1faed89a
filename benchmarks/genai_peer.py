"""Prints onnxruntime-genai's tokens a second. language.py runs it in that library's environment."""

import json
import sys
import time

import onnxruntime_genai as genai

prompt, new, threads = map(int, sys.argv[2:])
config = genai.Config(sys.argv[1])
config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
model = genai.Model(config)
for _ in range(2):  # the first round warms up
    options = genai.GeneratorParams(model)
    options.set_search_options(do_sample=False, min_length=prompt + new + 2, max_length=prompt + new + 2)
    generator = genai.Generator(model, options)
    times = []
    generator.append_tokens(list(range(100, 100 + prompt)))
    for _ in range(new + 1):
        generator.generate_next_token()
        times.append(time.perf_counter())
print(new / (times[-1] - times[0]))
