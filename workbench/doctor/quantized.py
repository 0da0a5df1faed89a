"""Findings for a model that was quantized before it came here."""

from workbench.core import Finding, Recipe, Repair


def packed_by_pytorch(layers: list[str], recipe: Recipe) -> Finding:
    changes = {"repairs": (*recipe.repairs, "unpack-quantized"), "smooth": False}
    if recipe.quantize == "none":
        changes["quantize"] = "int8-dynamic"
    return Finding.error(
        "already-quantized",
        f"PyTorch has already quantized {len(layers)} layers, into packed weights that only it can read.",
        "Unpack them to integers and scales.",
        layers[0],
        repairs=(Repair(label="Unpack them to their integers and scales", changes=changes, automatic=True),),
    )


def trained_with_scales(scales: list[str], recipe: Recipe) -> Finding:
    return Finding.error(
        "already-quantized",
        f"The checkpoint was trained with quantization, and a float loader would ignore its {len(scales)} "
        f"scale tensors, such as {', '.join(scales[:4])}.",
        "Its float weights can be used without them, and quantized afresh here.",
        scales[0],
        repairs=(Repair(label="Use its float weights", changes={"repairs": (*recipe.repairs, "float-weights")}),),
    )
