"""boundary-jax plan --config=CONFIG [--devices=8] [--memory_gb=96] [--config.FIELD=VALUE ...]

Shows the memory that training needs on each device, from shapes alone. The status is 1 if it does not fit."""

from absl import flags
from tabulate import tabulate

from boundary_jax.cli.arguments import define_config_flag, parse_settings
from boundary_jax.engines.layouts import MEMORY_SHARES, SERVER_GPUS
from boundary_jax.errors import InputError

_GB = 1e9


def define_flags(values: flags.FlagValues) -> None:
    define_config_flag(values)
    flags.DEFINE_integer("devices", 8, "GPUs or TPU chips, on all hosts together.", 1, flag_values=values)
    flags.DEFINE_float("memory_gb", 96, "Of each device.", 1, flag_values=values)
    layout = "As in launch/node.sh, or the JAX engine with no servers. Default: shared, and jax on one device."
    flags.DEFINE_enum("layout", None, [*MEMORY_SHARES, "jax"], layout, flag_values=values)
    flags.DEFINE_integer("server_tp", SERVER_GPUS, "GPUs to a server.", 1, flag_values=values)
    for name in ("trainer", "server"):
        flags.DEFINE_float(f"{name}_share", None, "As in launch/node.sh.", 0.01, 1, flag_values=values)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    settings = parse_settings(values, arguments)
    from boundary_jax.runs.plan import Hardware, plan, remedies, shortfall

    layout = values.layout or ("shared" if values.devices > 1 else "jax")
    fractions = (values.trainer_share, values.server_share)
    hardware = Hardware(values.devices, values.memory_gb * _GB, layout, values.server_tp, *fractions)
    budgets = plan(settings, hardware)
    print(f"{settings.model.name} on {values.devices} x {values.memory_gb:g} GB, in the {layout} layout")
    for budget in budgets:
        rows = {**budget.parts, "total": budget.total, "its share": budget.limit}
        table = [(name, size / _GB) for name, size in rows.items()]
        print(f"\n{tabulate(table, (budget.process, 'GB a device'), floatfmt='.1f')}")
    if not shortfall(budgets):
        print("\nIt fits.")
        return
    print("\nWhat would help:")
    for flag, enough in remedies(settings, hardware):
        print(f"  {flag}{'  (enough by itself)' * enough}")
    raise InputError("it does not fit")
