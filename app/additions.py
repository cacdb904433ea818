"""Join the files of a rerun's form with those of the earlier job."""

from collections import Counter
from dataclasses import dataclass
from pathlib import PurePosixPath

from app.uploads import Submission, check_file_count, check_size, name_clash
from modelkiln.contract.options import Options
from modelkiln.service.parts import Parts
from modelkiln.service.storage import upload_prefix
from modelkiln.service.tables import JobRow, StoredFile, UploadRow


@dataclass(frozen=True)
class Additions:
    """The job that a form adds to."""

    earlier: JobRow
    keeps_samples: bool

    def joined(self, sent: Submission, parts: Parts) -> Submission:
        """One upload with all of the files. The earlier ones are copied in storage, so either job can be deleted."""
        old, new = self.earlier.upload, sent.upload
        added: list[StoredFile] = [{**file, "name": _place_of(file["name"], old.files)} for file in new.files]
        files, samples = _not_among(old.files, added), _not_among(old.samples, new.samples) * self.keeps_samples
        names = [PurePosixPath(file["name"]) for file in (*files, *added)]
        folders = {folder for name in names for folder in name.parents}
        for clash in (name for name, count in Counter(names).items() if count > 1 or name in folders):
            raise name_clash(clash)
        every = [*files, *added, *samples, *new.samples]
        check_file_count(len(every), parts.settings)
        check_size(sum(file["size"] for file in every), parts.settings)

        def copies(own: list[StoredFile], kind: str) -> list[StoredFile]:
            return [parts.storage.copy(file, f"{upload_prefix(new.id)}/{kind}-{at}") for at, file in enumerate(own)]

        upload = UploadRow(
            id=new.id, files=copies(files, "file") + added, samples=copies(samples, "sample") + new.samples
        )
        return Submission(upload, sent.options or Options.model_validate(self.earlier.options))


def _place_of(name: str, earlier: list[StoredFile]) -> str:
    """A name without a folder belongs in the one folder that holds all of the earlier files, if there is one."""
    folder = min((PurePosixPath(file["name"]).parent for file in earlier), key=lambda each: len(each.parts))
    holds_all = all(PurePosixPath(file["name"]).is_relative_to(folder) for file in earlier)
    return str(folder / name) if holds_all and "/" not in name else name


def _not_among(old: list[StoredFile], new: list[StoredFile]) -> list[StoredFile]:
    names = {file["name"] for file in new}
    return [file for file in old if file["name"] not in names]
