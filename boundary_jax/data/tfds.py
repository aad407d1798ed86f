"""This module reads tensorflow-datasets from ArrayRecord files, so that TensorFlow is not needed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from boundary_jax.data.folders import choose_split
from boundary_jax.data.jsonl import Row
from boundary_jax.errors import InputError

SCHEME = "tfds://"


def prepared_folder(address: str) -> Path | None:
    """Returns the folder that `tfds:///PATH` or `tfds://./PATH` names. Any other address is a data set's name."""
    name = address.removeprefix(SCHEME)
    return Path(name).expanduser() if name.startswith(("/", ".", "~")) else None


def tfds_files(address: str, use: str, split: str | None) -> list[Path]:
    builder, split = _open(address, use, split)
    return [Path(path) for path in builder.info.splits[split].filepaths]


def tfds_rows(address: str, use: str, split: str | None) -> Iterator[Row]:
    builder, split = _open(address, use, split)
    number = 0
    try:
        for number, example in enumerate(builder.as_data_source(split=split), start=1):
            yield f"{address} ({split} row {number})", _plain(example)
    except (RuntimeError, ValueError, OSError) as error:
        raise InputError(f"cannot read {address} ({split} row {number + 1}): {error}") from error


def _open(address: str, use: str, split: str | None) -> tuple[Any, str]:
    import tensorflow_datasets as tfds

    name, folder = address.removeprefix(SCHEME), prepared_folder(address)
    try:
        if folder:
            builder = tfds.builder_from_directory(folder)
        elif tfds.core.naming.parse_builder_name_kwargs(name)[0].namespace:
            raise ValueError("a community data set would run downloaded code")
        elif not (builder := tfds.builder(name)).is_prepared():
            # The copies that are ready to download are TFRecord files.
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(file_format="array_record", download_config=config)
    except Exception as error:  # A builder may raise anything.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"tensorflow-datasets did not supply {address}: {reason}") from error
    if not builder.info.available_file_formats() & tfds.core.FileFormat.with_random_access():
        raise InputError(
            f"{builder.data_dir} holds TFRecord files, which need TensorFlow; "
            "set TFDS_DATA_DIR to another folder, to have the data set prepared again"
        )
    return builder, choose_split(address, list(builder.info.splits), use, split)


def _plain(value: Any) -> Any:
    """Converts an example to plain Python, since text arrives as bytes and lists as arrays."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value
