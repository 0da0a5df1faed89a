"""Findings for a model that was quantized before it came here."""

from workbench.core import Finding, Recipe, Repair


def packed_by_pytorch(layers: list[str], recipe: Recipe) -> Finding:
    changes = {"repairs": (*recipe.repairs, "unpack-quantized"), "smooth": False}
    if recipe.quantize == "none":
        changes["quantize"] = "int8-dynamic"
    message = f"PyTorch has already quantized {len(layers)} layers, into packed weights that only it can read."
    fix = "Unpack them to integers and scales."
    repair = Repair(label="Unpack them to their integers and scales", changes=changes, automatic=True)
    return Finding.error("already-quantized", message, fix, layers[0], repairs=(repair,))


def trained_with_scales(scales: list[str], recipe: Recipe) -> Finding:
    message = f"The checkpoint was trained with quantization, and a float loader would ignore its {len(scales)} "
    message += f"scale tensors, such as {', '.join(scales[:4])}."
    fix = "Its float weights can be used without them, and quantized afresh here."
    repair = Repair(label="Use its float weights", changes={"repairs": (*recipe.repairs, "float-weights")})
    return Finding.error("already-quantized", message, fix, scales[0], repairs=(repair,))
