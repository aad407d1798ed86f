"""boundary-jax index --corpus=SOURCE --output=DIR

Builds a search index, with its passages, for retrieval.index or `serve`. The same command resumes,
and takes in the files that were added, changed or removed since."""

from pathlib import Path

from absl import flags

from boundary_jax.cli.arguments import parse_flags
from boundary_jax.retrieval.retriever import DEFAULT_ENCODER, KINDS


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("corpus", None, "A passage file, or a folder of documents.", flag_values=values, required=True)
    flags.DEFINE_string("output", None, "A new or empty folder.", flag_values=values, required=True)
    flags.DEFINE_enum(
        "kind",
        "bm25",
        KINDS,
        "The default needs no model. The others hold E5 vectors: flat is exact, ivf is a quarter of the size, "
        "and hnsw is a graph for fast search on a CPU.",
        flag_values=values,
    )
    flags.DEFINE_string("encoder", None, f"An E5 name or folder. Default: {DEFAULT_ENCODER}.", flag_values=values)
    flags.DEFINE_string(
        "vectors",
        None,
        "A flat FAISS file of this corpus, such as e5_Flat.index, from which to make ivf or hnsw without embedding.",
        flag_values=values,
    )


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    parse_flags(values, arguments)
    from boundary_jax.retrieval.index_folder import build_index

    vectors = Path(values.vectors).expanduser() if values.vectors else None
    passages = build_index(values.corpus, Path(values.output).expanduser(), values.kind, values.encoder, vectors)
    print(f"{values.output} holds a {values.kind} index of {passages:,} passages.")
