"""The record of one way in which a result departs from the upload."""

from collections.abc import Iterable
from typing import Literal, Self

from pydantic import BaseModel, Field, JsonValue

# fmt: off
EditKind = Literal[
    "model_choice", "checkpoint_choice", "signature_choice", "weights_choice", "output_choice", "unused_files",
    "cut", "constant", "input_removed", "input_pipeline", "batch_freed", "batch_kept", "resized", "renamed",
    "inference_mode", "training_switch", "dropout", "batch_norm", "training_output", "branch_removed", "assertion",
    "compatibility", "layout", "declared_shape", "opset", "image_cast", "quantisation", "step_left_out",
    "head", "missing_weights", "unused_weights", "preprocessing", "code", "state", "pairing", "samples",
]
# fmt: on


class Edit(BaseModel):
    """One choice among the uploaded files, or one change to the model, with the evidence for it."""

    kind: str = Field(description="What it is about, such as `dropout`. Later releases add kinds.")
    status: Literal["asked", "checked", "inferred", "assumed"] = Field(
        description="`asked`: an option says so. `checked`: the original runs without it, so validation covers it. "
        "`inferred`: it follows from the model or its files. `assumed`: it is a guess, and so a warning."
    )
    summary: str = Field(description="Its sentence in `decisions` or `warnings`.")
    evidence: str
    places: list[str] = Field([], description="The nodes, layers, tensors or files that it concerns.")
    value: JsonValue = Field(None, description="For an input of the upload's signature: what it was fixed at.")
    changes_reference: bool = Field(False, description="Whether the original is changed too, unseen by validation.")

    @classmethod
    def asked(cls, kind: EditKind, summary: str, option: str, places: Iterable[str] = ()) -> Self:
        evidence = f"The option `{option}` asks for it."
        return cls(kind=kind, status="asked", summary=summary, evidence=evidence, places=list(places))

    @classmethod
    def checked(cls, kind: EditKind, summary: str, evidence: str, places: Iterable[str] = ()) -> Self:
        return cls(kind=kind, status="checked", summary=summary, evidence=evidence, places=list(places))

    @classmethod
    def inferred(cls, kind: EditKind, summary: str, evidence: str, places: Iterable[str] = ()) -> Self:
        return cls(kind=kind, status="inferred", summary=summary, evidence=evidence, places=list(places))

    @classmethod
    def assumed(cls, kind: EditKind, summary: str, evidence: str, places: Iterable[str] = ()) -> Self:
        return cls(kind=kind, status="assumed", summary=summary, evidence=evidence, places=list(places))

    def with_value(self, value: JsonValue) -> Self:
        return self.model_copy(update={"value": value})

    def on_both_sides(self) -> Self:
        """The same edit, marked as one that the original gets too."""
        return self.model_copy(update={"changes_reference": True})
