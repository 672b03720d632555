"""A Design's folder. A list of checksums tells our files from the user's, and nothing is lost unasked."""

import fcntl
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from convloom.model.errors import ConvloomError
from convloom.model.files import write_refusal
from convloom.model.text import printable
from convloom.planner.design import FILE_NAME as DESIGN
from convloom.planner.design import Design, RetiredDesign

VERILOG = "convloom_core.v"
BITSTREAM = "convloom.bit"
RECORD = "build.json"
LOG = "nextpnr.log"
REPORT = "nextpnr.json"
BUILT = (BITSTREAM, RECORD, LOG, REPORT)
CHECKSUMS = "convloom.sha256"
_OF_ONE_DESIGN = (".program", ".program.h", ".v", "_tb.hex")  # the endings of files that suit no other Design id
_MOST_STEM_BYTES = 200  # of a file's name, which any file system takes
_LINE = re.compile(rb"[0-9a-f]{64}  (?P<name>[^/\n\0]{1,255})\n")


class Folder:
    """The folder that a command writes to.

    A command may replace those of our files that it writes anew. Any other loss needs `force`.
    """

    def __init__(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        self.path = Path(path)
        self.force = force

    @property
    def design(self) -> Design | RetiredDesign | None:
        """The Design that is stored here, if one can be read."""
        try:
            return Design.load(self.path / DESIGN)
        except ConvloomError:
            return None

    def read(self, names: Iterable[str]) -> dict[str, bytes]:
        """The contents of those of the files that exist."""
        try:
            return {name: (self.path / name).read_bytes() for name in names if (self.path / name).is_file()}
        except OSError as error:
            raise ConvloomError(f"Cannot read {self.path}: {error.strerror}. Choose another folder.") from error

    def ours(self) -> dict[str, bytes]:
        """The files that are still as we wrote them."""
        listed = self._listed()
        return {name: content for name, content in self.read(listed).items() if _line(name, content) in listed[name]}

    def check(self, design: Design, files: Mapping[str, bytes | None]) -> None:
        """Makes the folder, and refuses now what `write` would refuse later. None stands for any content."""
        self._make()
        ours = self.ours()
        outdated = self._outdated(design, files, ours)
        for name in [*files, *outdated, CHECKSUMS]:
            if (self.path / name).is_dir():
                raise ConvloomError(f"{self.path / name} is in the way: it is a folder. Move it, or choose another -o.")
        if self.force:
            return
        losses = [
            f"{self.path / name} is in the way: convloom did not write it, or it has been changed since."
            for name in self._in_the_way(files, outdated, ours)
        ]
        removed = sorted((outdated & ours.keys()) - files.keys())
        if removed:
            losses.append(
                f"This command would remove {printable(', '.join(removed))} from {self.path}, "
                "since it writes another Design or Program there."
            )
        if losses:
            advice = "Choose another folder for -o, or give --force (force=True in Python) to give up those files."
            raise ConvloomError("\n".join([*losses, advice]))

    def write(self, design: Design, files: Mapping[str, bytes]) -> None:
        """Removes the files that `design` and `files` outdate, and then puts each of `files` in place whole."""
        self._make()
        with self._locked(), TemporaryDirectory(dir=self.path, prefix=".convloom-") as temporary:
            self.check(design, files)
            drafts = Path(temporary)
            ours = self.ours()
            outdated = self._outdated(design, files, ours)
            halfway_checksums, final_checksums = self._checksum_lists(files, outdated, ours)

            # All writing comes first, so that a full disk changes nothing.
            for name, content in files.items():
                (drafts / name).write_bytes(content)
            (drafts / "halfway").write_bytes(halfway_checksums)
            (drafts / CHECKSUMS).write_bytes(final_checksums)

            (drafts / "halfway").replace(self.path / CHECKSUMS)  # both old and new, in case we are stopped
            for name in outdated:
                (self.path / name).unlink()
            # design.json goes first, since a bitstream must never lie beside that of another Design.
            for name in sorted(files, key=lambda name: name != DESIGN):
                (drafts / name).replace(self.path / name)
            (drafts / CHECKSUMS).replace(self.path / CHECKSUMS)

    def _checksum_lists(
        self, files: Mapping[str, bytes], outdated: set[str], ours: Mapping[str, bytes]
    ) -> tuple[bytes, bytes]:
        """The list of checksums for while `files` are being put in place, and the one for afterwards."""
        # A changed file keeps its old checksum, so it never passes for ours unless the change is undone.
        old_lines = {name: lines for name, lines in self._listed().items() if (self.path / name).exists()}
        old_lines |= {name: {_line(name, content)} for name, content in ours.items()}

        halfway = {_line(name, content) for name, content in files.items()}
        final = set(halfway)
        for name, lines in old_lines.items():
            halfway |= lines
            if name not in outdated and name not in files:
                final |= lines
        return b"".join(sorted(halfway)), b"".join(sorted(final))

    def _outdated(self, design: Design, files: Mapping[str, bytes | None], ours: Mapping[str, bytes]) -> set[str]:
        """The present files that would be wrong beside the new ones. Of the user's, only a bitstream is counted."""
        stored = self.design
        names = set()
        if design != stored:
            names |= ours.keys() & BUILT
            if os.path.lexists(self.path / BITSTREAM):
                names.add(BITSTREAM)
        if stored is None or stored.id != design.id:
            names |= {name for name in ours if name.endswith(_OF_ONE_DESIGN)}
        programs = self.read(name for name in files if name.endswith(".program"))
        for name, content in programs.items():
            if content != files[name] and f"{name}.h" in ours:
                names.add(f"{name}.h")
        return names

    def _in_the_way(
        self, files: Mapping[str, bytes | None], outdated: set[str], ours: Mapping[str, bytes]
    ) -> list[str]:
        """The user's files whose contents would be lost."""
        present = self.read([*files, CHECKSUMS])
        names = []
        for name in sorted((files.keys() | outdated) - ours.keys()):
            is_the_same = name in present and present[name] == files.get(name)
            if os.path.lexists(self.path / name) and not is_the_same:
                names.append(name)
        text_besides_checksums = _LINE.sub(b"", present.get(CHECKSUMS, b""))
        if text_besides_checksums:
            names.append(CHECKSUMS)
        return names

    def _listed(self) -> dict[str, set[bytes]]:
        """Each file's lines in the list of checksums. There are two if a command was stopped halfway."""
        listed: dict[str, set[bytes]] = {}
        checksums = self.read([CHECKSUMS]).get(CHECKSUMS, b"")
        for line in _LINE.finditer(checksums):
            listed.setdefault(os.fsdecode(line["name"]), set()).add(line[0])
        return listed

    def _make(self) -> None:
        with self._writing():
            if os.path.lexists(self.path) and not self.path.is_dir():
                raise ConvloomError(f"Cannot write to {self.path}: it is not a folder. Choose another for -o.")
            self.path.mkdir(parents=True, exist_ok=True)
            with TemporaryFile(dir=self.path) as probe:
                probe.write(b"\n")  # a disk that is full already is found before the slow work

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keeps other commands out, since two at once would each drop the other's checksums.

        The lock is on the folder itself, so that it leaves no lock file.
        """
        with self._writing(), ExitStack() as stack:
            descriptor = os.open(self.path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            with suppress(OSError):  # NFS locks no folder
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Turns a failure of the file system into a refusal."""
        try:
            yield
        except OSError as error:
            raise write_refusal(f"to {self.path}", error, "choose another folder") from error


def program_stem(model_names: Sequence[str]) -> str:
    """What the file of these models' Program is called."""
    stem = "+".join(Path(name).stem for name in model_names)
    return printable(stem).encode()[:_MOST_STEM_BYTES].decode(errors="ignore")


def _line(name: str, content: bytes) -> bytes:
    """A file's line in the list of checksums, as `sha256sum` prints it."""
    return os.fsencode(f"{hashlib.sha256(content).hexdigest()}  {name}\n")
