"""The `fgrpo` command. Commands import the library when they run, so that `--help` answers at once."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from inspect import signature
from itertools import pairwise

from cyclopts import App, CycloptsError

from fgrpo.cli.demo import demo
from fgrpo.cli.inspect import inspect
from fgrpo.cli.measure import blend, evaluate, forgetting, recover, report, score
from fgrpo.cli.output import print_error, show_logs
from fgrpo.cli.theory import plan, simulate
from fgrpo.cli.train import export, sweep, train
from fgrpo.errors import FgrpoError, InputError, explain_out_of_memory
from fgrpo.runtime.machine import set_torch_defaults
from fgrpo.runtime.signals import Terminated, handle_sigterm
from fgrpo.synonyms import our_name

app = App(
    name="fgrpo",
    help="Reinforcement learning with verifiable rewards that keeps rare solutions.",
    help_format="plaintext",
    result_action="return_none",
    suppress_keyboard_interrupt=False,
)
COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo,
    "train": train,
    "eval": evaluate,
    "score": score,
    "forgetting": forgetting,
    "report": report,
    "recover": recover,
    "blend": blend,
    "sweep": sweep,
    "plan": plan,
    "simulate": simulate,
    "inspect": inspect,
    "export": export,
}
_IN_EVALUATION = {"group_size": "samples", "eval_samples": "samples", "eval_data": "data"}
for order, (name, command) in enumerate(COMMANDS.items()):
    app.command(command, name=name, sort_key=order)


def main(arguments: Sequence[str] | None = None) -> None:
    show_logs()
    set_torch_defaults()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may not have every character
    try:
        with (
            handle_sigterm(),
            explain_out_of_memory("working", "Use less data, or a machine with more memory."),
        ):
            app(arguments, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `fgrpo inspect --json | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except CycloptsError as error:
        print_error(_name_our_flags(sys.argv[1:] if arguments is None else arguments) or str(error))
        sys.exit(2)
    except (InputError, OSError) as error:
        print_error(str(error))
        sys.exit(2)
    except FgrpoError as error:
        print_error(str(error))
        sys.exit(1)
    except KeyboardInterrupt as stop:
        print_error("interrupted. To continue, run the same command again, with --resume for `fgrpo train`.")
        sys.exit(143 if isinstance(stop, Terminated) else 130)
    except RuntimeError as error:
        if "home directory" not in str(error):  # from pathlib
            raise
        print_error("A path starts with ~NAME, and there is no such user. Did you mean ~/NAME?")
        sys.exit(2)


def _name_our_flags(arguments: Sequence[str]) -> str:
    """Return a line for each flag of TRL or override of verl that this command spells otherwise."""
    command = COMMANDS.get(arguments[0]) if arguments else None
    flags = signature(command).parameters if command else {}
    lines = []
    for before, given in pairwise(arguments):
        name = given.partition("=")[0]
        is_option = name.startswith("--") or ("." in name and name != given and before != "--vllm-args")
        if is_option and name.lstrip("-").replace("-", "_") not in flags and (ours := our_name(name)):
            ours = ours if ours in flags else _IN_EVALUATION.get(ours, ours)
            lines += [f"Unknown option {name}. Use --{ours.replace('_', '-')}."] * (ours in flags)
    return "\n".join(lines)
