"""An export's manifest: what a host needs to know to call the model, and which files it has."""

import base64
import dataclasses
import json
import re
import secrets
import typing
from dataclasses import dataclass, field
from pathlib import Path

from .. import _native
from ..errors import Error, FormatError
from ..runtime import calling
from ..runtime.calling import Tree
from ..support import disk
from . import checksums
from .annotations import fits
from .scalars import FLOAT_WORD_BITS, ScalarInputs
from .staging import DATA, ID

FORMAT = 2
MAX_NAME_BYTES = 128  # leaves room for the rest of an engine's file name
MANIFEST = "manifest.json"


@dataclass
class Manifest:
    """Stored as JSON in the .ksop file and in the .onnx file, each with the files that it needs.

    `scalars`, `ranges` and `aligned` describe the ONNX graph, and are empty if there is none.
    """

    name: str
    archs: list[str]
    arguments: dict[str, Tree]
    result: Tree
    inputs: list[str]  # graph inputs, in the order of the arguments' tensors
    scalars: dict[str, ScalarInputs]  # in the order of the arguments
    ranges: dict[str, list[list[int]]]  # per dynamic input: its least, example and greatest shape
    outputs: list[str]  # graph outputs, in the order of the result's tensors
    state: dict[str, str]  # each input that the model updates, and the output to bind to it
    aligned: list[str]  # inputs whose address must be a multiple of 16
    notes: list[str]
    signature: str  # an op without steps, in base64, that checks a call and infers its shapes
    buffers: dict[str, str] = field(
        default_factory=dict
    )  # for each state tensor that the model owns, the file with its initial value
    files: dict[str, int] = field(
        default_factory=dict
    )  # the data files that must be beside the manifest's own, with their sizes in bytes
    # Of each data file, and of the "graph", the whole "onnx" file and the "op".
    digests: dict[str, str] = field(default_factory=dict)
    # For the inputs that must be laid out as in the example: the order of dimensions in memory.
    layouts: dict[str, list[int]] = field(default_factory=dict)
    backends: list[str] = field(default_factory=lambda: ["onnx"])  # the first is the default
    libraries: list[str] = field(default_factory=list)  # NVIDIA's, which the native op opens
    plugin_api: str = "auto"
    has_float64: bool = False  # whether any ordinary operator has a float64 result
    # Why it is not proved that the rows of a batch are independent, or "" if it is.
    batching_obstacle: str = "the release that wrote this export did not look at its rows"
    is_named: bool = True  # False if `name` is only that of the model's class or function
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    format: int = FORMAT
    kernship: str = _native.version

    @classmethod
    def parse(cls, text: str, path: Path) -> "Manifest":
        """Read and validate the manifest that the file at `path` holds."""
        try:
            fields = json.loads(text)
            if (version := fields["format"]) in range(1, FORMAT + 1):
                manifest = cls(**fields)
                manifest._check()
                return manifest
        except (ValueError, KeyError, TypeError, RecursionError, Error) as error:
            raise FormatError(f"the manifest in {path} is damaged: {error}") from None
        raise FormatError(
            f"{path} has format {version!r}, and kernship {_native.version} reads up to {FORMAT}"
            + "; upgrade kernship" * (isinstance(version, int) and version > FORMAT)
        )

    def text(self, indent: int | None = None) -> str:
        return json.dumps(dataclasses.asdict(self), indent=indent)

    @property
    def stem(self) -> str:
        """The prefix of the names of this export's data files and engines."""
        return f"{self.name}.{self.id}"

    @property
    def has_graph(self) -> bool:
        """Whether the export has an .onnx file, which TensorRT reads too."""
        return self.backends != ["native"]

    def signature_op(self) -> _native.Op:
        return _native.Op.parse(decode(self.signature))

    def with_files(self, *paths: Path) -> "Manifest":
        """A copy that also records the sizes and checksums of these data files."""
        unknown = (path for path in paths if path.name not in self.digests)
        return dataclasses.replace(
            self,
            files=self.files | {path.name: path.stat().st_size for path in paths},
            digests=self.digests | {path.name: checksums.of_file(path) for path in unknown},
        )

    def check_files(self, folder: Path) -> None:
        """Compare each data file with its size and checksum. Early exports lack some checksums."""
        for name, size in self.files.items():
            with disk.refusing_os_errors(f"read {folder / name}"):
                actual = (folder / name).stat().st_size
            if actual != size:
                raise FormatError(f"{folder / name} has {actual} bytes instead of {size}")
            checksums.check(folder / name, self.digests.get(name))

    def _check(self) -> None:
        """Raises ValueError if the manifest is malformed."""
        for name, hint in typing.get_type_hints(Manifest).items():
            if not fits(getattr(self, name), hint):
                raise ValueError(f"its {name} has the wrong type")
        data = re.compile(rf"{re.escape(self.stem)}\.({DATA})")
        named = is_name(self.name) and re.fullmatch(ID, self.id)
        if not named or not all(map(data.fullmatch, (*self.files, *self.buffers.values()))):
            raise ValueError("it names a file that is not the export's own")
        signature = self.signature_op().data()
        calling.Convention(self.arguments, self.result, signature)
        words = {
            _native.SymbolKind.IntScalar: 1,
            _native.SymbolKind.FloatScalar: len(FLOAT_WORD_BITS),
        }
        carriers = [words[symbol.kind] for symbol in signature.symbols if symbol.kind in words]
        if (
            len(set(self.inputs)) != len(signature.inputs)
            or (len(self.inputs), len(self.outputs))
            != (len(signature.inputs), len(signature.outputs))
            or (self.has_graph and [len(s["inputs"]) for s in self.scalars.values()] != carriers)
            or not self.state.keys() <= {*self.inputs, *self.buffers}
        ):
            raise ValueError("its inputs and outputs are not those of its signature")
        if not self.backends:
            raise ValueError("it has no back end")


def is_name(name: str) -> bool:
    """Whether `name` is allowed for an export, and so is safe to use in file names."""
    return bool(re.fullmatch(r"\w[\w. -]*", name)) and len(name.encode()) <= MAX_NAME_BYTES


def decode(text: str | bytes) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise FormatError("an op in the model is damaged: it is not base64") from None
