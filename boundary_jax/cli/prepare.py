"""boundary-jax prepare --config=CONFIG [--config.FIELD=VALUE ...]

Downloads what a config needs and builds what its retriever derives, so that it trains with HF_HUB_OFFLINE=1.
A config with nothing to search gets wiki-18 and its E5 index, about 85 GB. The same command resumes."""

import json
import shlex

from absl import flags

from boundary_jax.cache import cache_folder
from boundary_jax.cli.arguments import check_output, define_config_flag, parse_settings
from boundary_jax.data.questions import read_questions
from boundary_jax.data.sources import source_files
from boundary_jax.rules import Rule
from boundary_jax.runs import wiki18
from boundary_jax.runs.outputs import check_by_receipt, write_with_receipt
from boundary_jax.schema import QUESTION_FIELDS, START, fields_with
from boundary_jax.urls import hide_keys, is_url


def define_flags(values: flags.FlagValues) -> None:
    define_config_flag(values)
    flags.DEFINE_string("output", None, "A JSON file for the model's folder and sizes.", flag_values=values)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    settings = parse_settings(values, arguments)
    if output := values.output and check_output(values.output, []):
        check_by_receipt(output, "prepare")

    from boundary_jax.model.huggingface import find_model
    from boundary_jax.model.weights import is_adapter, weight_shapes
    from boundary_jax.retrieval.sources import open_index
    from boundary_jax.runs import assembly

    settings.require("model.name", "data.train")
    assembly.make_world(settings)
    # The smallest inputs come first, so that a mistake does not wait for a large download.
    for field, use in QUESTION_FIELDS.items():
        for source in settings[field]:
            read_questions(source, use)
    model = find_model(settings["model.name"])
    shapes = weight_shapes(assembly.make_spec(settings.model, model))
    if settings.frozen.model not in (None, "", START):
        find_model(settings["frozen.model"])
    retrieval = wiki18.or_wiki18(settings.retrieval)
    if not (retrieval.url or retrieval.tool):
        if retrieval.corpus:
            source_files(retrieval.corpus, "corpus")
        if retrieval.index == str(wiki18.index_file()):
            wiki18.fetch_index()
        # Opening it fetches the encoder, stores or indexes the passages, and checks that they belong together.
        open_index(retrieval.corpus, retrieval.index, retrieval.encoder, cache_folder(), gpu=False)

    if output:
        parameters = sum(like.size for name, like in shapes.items() if not is_adapter(name))
        trained = sum(like.size for name, like in shapes.items() if is_adapter(name)) or parameters
        sizes = {"model": str(model), "parameters": parameters, "trained": trained}
        write_with_receipt(output, "prepare", json.dumps(sizes))
    fields = {path: getattr(retrieval, path.partition(".")[2]) for path in fields_with(Rule.RETRIEVER)}
    searched = shlex.join(f"--config.{path}={hide_keys(v) if is_url(v) else v}" for path, v in fields.items() if v)
    print(f"Ready. The model is in {model}, and the retriever is {searched}")
