"""Exports and verifies in float. A failure goes to the doctor, and a repair that keeps the outputs is made at once."""

from dataclasses import dataclass

from workbench.cache import Entry
from workbench.preparing import describe, prepare
from workbench.recipe import Recipe
from workbench.run import Finding, Job, Repair, Verification
from workbench.steps import Steps
from workbench.targets import TARGETS
from workbench.targets.base import Order
from workbench.worker import Failed

LIMITING = ("lengths", "fixed_batch")


@dataclass
class Export:
    """Filled in as far as it gets, so that a failure still tells what was tried."""

    steps: Steps
    job: Job
    recipe: Recipe
    cured: tuple[tuple[Finding, Repair], ...] = ()

    def verified(self) -> tuple[Order, Entry, Verification]:
        while True:
            try:
                return self._attempt()
            except Failed as failure:
                offers = failure.finding.repairs if failure.finding else ()
                repair = next(
                    (x for x in offers if x.automatic and self.recipe.replace(**x.changes) != self.recipe), None
                )
                if not (repair and failure.finding) or any(repair == made for _, made in self.cured):
                    raise
                self.recipe = self.recipe.replace(**repair.changes).resolved()
                self.cured += ((failure.finding, repair),)

    def repaired(self) -> list[Finding]:
        """The cured faults. One that left the export with fewer shapes than the model takes stays a warning."""
        findings = []
        for finding, repair in self.cured:
            limited = any(field in repair.changes for field in LIMITING)
            outcome = (
                "The export refuses any other, and shorter text is padded to it." if limited else "It was verified."
            )
            update = {
                "severity": "warning" if limited else "info",
                "fix": f"Repair made: {repair.label[0].lower()}{repair.label[1:]}. {outcome}",
                "repairs": tuple(other for other in finding.repairs if not other.automatic),
            }
            findings.append(finding.model_copy(update=update))
        return findings

    def _attempt(self) -> tuple[Order, Entry, Verification]:
        steps, job, target = self.steps, self.job, TARGETS[self.recipe.target]
        if (scales := describe(steps, job).result["scales"]) and "float-weights" not in self.recipe.repairs:
            raise Failed("", "", _quantization_aware(scales, self.recipe))
        order = prepare(steps, job, self.recipe)
        self.recipe = order.recipe
        if (quantized := order.original.result.get("quantized")) and "unpack-quantized" not in self.recipe.repairs:
            raise Failed("", "", _already_quantized(quantized, self.recipe))
        try:
            exported = target.export(steps, order)
        except Failed as failure:
            if failure.finding is None and job.model.kind != "onnx":
                inputs = (order.weights, job.task, order.example, self.recipe, str(failure))
                self._consult(failure, "doctor.exports:explain", inputs)
            raise
        try:
            return order, exported, Verification(**target.check(steps, order, exported).result["verification"])
        except Failed as failure:
            if failure.finding is None or failure.finding.code != "out-of-memory":
                known = order.original.result
                fixed = (known.get("fixed_batch", job.batch_size), job.length or known["fixed_length"])
                self._consult(
                    failure,
                    "doctor.compare:explain",
                    (order.weights, job.task, exported, order.probes, self.recipe, fixed),
                )
            raise

    def _consult(self, failure: Failed, function: str, inputs: tuple[object, ...]) -> None:
        stage = self.steps.title
        try:
            failure.finding = self.steps.call("Finding the cause", function, *inputs, torch=True) or failure.finding
        except Failed as second:
            failure.trace += f"\nThe search for its cause failed too:\n{second.trace}"
        finally:
            self.steps.title = stage


def _already_quantized(layers: list[str], recipe: Recipe) -> Finding:
    changes = {"repairs": (*recipe.repairs, "unpack-quantized"), "smooth": False}
    if recipe.quantize == "none":
        changes["quantize"] = "int8-dynamic"
    return Finding(
        code="already-quantized",
        severity="error",
        message=f"PyTorch has already quantized {len(layers)} layers, into packed weights that only it can read.",
        fix="Unpack them to integers and scales.",
        where=layers[0],
        repairs=(Repair(label="Unpack them to their integers and scales", changes=changes, automatic=True),),
    )


def _quantization_aware(scales: list[str], recipe: Recipe) -> Finding:
    return Finding(
        code="already-quantized",
        severity="error",
        message=f"The checkpoint was trained with quantization, and a float loader would ignore its {len(scales)} "
        f"scale tensors, such as {', '.join(scales[:4])}.",
        fix="Its float weights can be used without them, and quantized afresh here.",
        where=scales[0],
        repairs=(Repair(label="Use its float weights", changes={"repairs": (*recipe.repairs, "float-weights")}),),
    )
