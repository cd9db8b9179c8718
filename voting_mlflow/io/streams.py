"""Open a file as a stream of bytes or text, with decompression and encoding detection."""

import bz2
import codecs
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import IO, Any

import chardet
import pyarrow as pa

from voting_mlflow.errors import InputError, format_values, quote_value
from voting_mlflow.io.layout import ReadContext

MAX_DECOMPRESSED_BYTES = 32 * 2**30
MAX_COMPRESSION_RATIO = 200  # applies above MIN_CHECKED_BYTES; real tables have a ratio of 5 to 10
MIN_CHECKED_BYTES = 2**27
BLOCK_BYTES = 2**20
ZIP_MAGIC = b"PK\x03\x04"
UTF_8 = "utf-8-sig"  # also decodes a file without a byte order mark
_UTF_8_NAMES = ("ascii", "utf-8", UTF_8)
_UNICODE_ENCODINGS = (*_UTF_8_NAMES, "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Each additional candidate causes more Windows-1252 files with few accents to be misdetected.
_CODE_PAGES = ("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "cp949", "gb18030")
_ENCODING_SAMPLE_BYTES = 200_000


def _open_zip_member(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:  # the returned member keeps the file open
        member_names = [
            entry.filename
            for entry in archive.infolist()
            if not entry.is_dir() and not PurePosixPath(entry.filename).name.startswith(".")  # macOS metadata
        ]
        if len(member_names) != 1:
            raise InputError(
                f"The ZIP archive must contain one file, but has {format_values(member_names) or 'none'}. Extract it."
            )
        try:
            return archive.open(member_names[0])
        except RuntimeError:
            raise InputError("The ZIP archive is encrypted or uses an unsupported compression. Extract it.") from None


_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[[Path], Any]] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ\0",): lzma.open,
    (b"\x28\xb5\x2f\xfd",): lambda path: io.BufferedReader(pa.input_stream(str(path), compression="zstd")),
    (ZIP_MAGIC,): _open_zip_member,
}


def read_magic_bytes(path: Path) -> bytes:
    """Return the first 64 bytes of the file, which identify its format."""
    with path.open("rb") as file:
        return file.read(64)


def is_compressed(path: Path) -> bool:
    return any(map(read_magic_bytes(path).startswith, _DECOMPRESSORS))


def open_binary(path: Path) -> Any:
    """Return a stream of the file's decompressed bytes."""
    magic_bytes = read_magic_bytes(path)
    for signatures, open_compressed in _DECOMPRESSORS.items():
        if magic_bytes.startswith(signatures):
            return open_compressed(path)
    return path.open("rb")


def measure_decompressed_bytes(path: Path) -> int:
    """Return the decompressed size, or raise `InputError` as soon as it exceeds the limit."""
    if not is_compressed(path):
        return path.stat().st_size
    byte_count = 0
    with open_binary(path) as file:
        while block := file.read(BLOCK_BYTES):
            validate_decompressed_size(byte_count := byte_count + len(block), path)
    return byte_count


def validate_decompressed_size(byte_count: int, path: Path) -> None:
    """Raise `InputError` if `byte_count` is implausibly large for the size of the compressed file."""
    if byte_count > max(MIN_CHECKED_BYTES, min(MAX_DECOMPRESSED_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size)):
        raise InputError(
            f"The decompressed file exceeds the limit of {MAX_COMPRESSION_RATIO} times its size or "
            f"{MAX_DECOMPRESSED_BYTES >> 30} GB. If it is a valid table, decompress it or save it as Parquet."
        )


def detect_encoding(path: Path, context: ReadContext) -> str:
    """Return the requested encoding, else the detected one, else that of the training file."""
    candidates = _UNICODE_ENCODINGS if context.training_encoding else _UNICODE_ENCODINGS + _CODE_PAGES
    encoding = (
        context.encoding
        or chardet.detect(
            _read_non_ascii_lines(path), include_encodings=candidates, no_match_encoding=None, compat_names=False
        )["encoding"]
        or context.training_encoding
    )
    if encoding is None:
        raise InputError("The file contains control characters, or is not text. Save it as CSV, or pass --encoding.")
    try:
        "a".encode(encoding)
    except LookupError:
        raise InputError(
            f"Unknown encoding {quote_value(encoding)}. Pass a codec name such as utf-8, cp1250 or shift_jis."
        ) from None
    encoding = codecs.lookup(encoding).name
    if encoding not in _UNICODE_ENCODINGS:
        context.code_page = encoding
        if not context.encoding:
            context.add_note(f"The file is read in the encoding {encoding}. If the text is garbled, pass --encoding.")
    return UTF_8 if encoding in _UTF_8_NAMES else encoding


def open_text(path: Path, encoding: str) -> IO[str]:
    return io.TextIOWrapper(open_binary(path), encoding=encoding, newline="")


def _read_non_ascii_lines(path: Path) -> bytes:
    """Return the first non-ASCII lines only, because the file may be larger than memory."""
    sample = b""
    with open_binary(path) as file:
        while len(sample) < _ENCODING_SAMPLE_BYTES and (block := file.read(BLOCK_BYTES) + file.readline(BLOCK_BYTES)):
            if not _is_ascii_text(block):
                sample += b"".join(line for line in block.splitlines(keepends=True) if not _is_ascii_text(line))
    return sample


def _is_ascii_text(content: bytes) -> bool:
    return content.isascii() and b"\0" not in content
