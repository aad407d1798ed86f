"""The converter, xberg, turns PDF, Word, HTML and reStructuredText files into Markdown, with a mark for each page."""

import asyncio
import hashlib
import importlib.metadata
from concurrent.futures import ThreadPoolExecutor

from boundary_jax.cache import cache_folder
from boundary_jax.data.jsonl import write_atomically
from boundary_jax.errors import InputError

PAGE_MARK = "<!-- boundary_jax page "
_SECONDS = 300
_MOST_UNREADABLE = 0.02  # A PDF with more characters than this that map to no letter is garbled.


class MissingConverter(InputError):
    """The fault is not the file's, so the file must not be left out for it."""


def to_markdown(name: str, suffix: str, content: bytes) -> str:
    """Converts a file once, and keeps the result in the cache folder. Nothing is fetched, and no image is read."""
    try:
        version = importlib.metadata.version("xberg")
    except importlib.metadata.PackageNotFoundError:
        raise MissingConverter(
            f"{name} needs the converter: pip install '.[documents]' in boundary_jax's folder"
        ) from None
    kept = cache_folder() / "documents" / f"{version}-{hashlib.sha256(content).hexdigest()}{suffix}.md"
    if not kept.exists():
        write_atomically(kept, _convert(name, suffix, content))
    text = kept.read_text(encoding="utf-8")
    if suffix == ".pdf" and text.count("\ufffd") > _MOST_UNREADABLE * len(text):
        raise InputError(f"{name}: its fonts do not say which letters they draw; run OCR on it")
    if suffix not in (".pdf", ".docx") and "\ufffd" in text and "\ufffd" not in content.decode(errors="ignore"):
        raise InputError(f"{name}: the text is not UTF-8, and does not declare its encoding; save the file as UTF-8")
    return text


def _convert(name: str, suffix: str, content: bytes) -> str:
    import xberg

    marks = xberg.PageConfig(insert_page_markers=True, marker_format=f"\n\n{PAGE_MARK}{{page_num}} -->\n\n")
    config = xberg.ExtractionConfig(
        use_cache=False,
        disable_ocr=True,
        output_format="markdown",
        pages=marks if suffix == ".pdf" else None,  # A Word file's pages depend on what lays it out.
        extraction_timeout_secs=_SECONDS,
    )
    source = xberg.ExtractInput(kind="bytes", bytes=content, filename=f"document{suffix}")
    try:
        with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs an event loop.
            return thread.submit(asyncio.run, xberg.extract(source, config)).result().results[0].content
    except Exception as error:  # Its errors share no class.
        cause = "it needs a password" if "password" in str(error) else f"it cannot be converted ({error!s:.200})"
        raise InputError(f"{name}: {cause}") from error
