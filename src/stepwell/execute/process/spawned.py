"""A task process that starts as a fresh interpreter, where a fork might hang."""

import os
import pickle
import sys
from pathlib import Path
from typing import BinaryIO, NoReturn

from stepwell.execute.messages import SPEC_FILE
from stepwell.execute.process import streams
from stepwell.execute.process.entering import failing_batch
from stepwell.execute.process.exit_handlers import second_import
from stepwell.execute.process.task import Launch, run_batch
from stepwell.fingerprint.code.sources import pin_sources
from stepwell.fingerprint.project import Project
from stepwell.fingerprint.state import imports
from stepwell.loading.importing import enter
from stepwell.loading.program import Program, name_script

_BOOT = (
    "import pickle, sys; start = open(sys.argv[1], 'rb'); sys.path[:] = pickle.load(start); "
    "from stepwell.execute.process.spawned import resume; resume(start)"
)


def become(program: Program, launch: Launch) -> NoReturn:
    from stepwell.fingerprint.values.names import main_name

    start = launch.folder / "start"
    bare = Program(program.root, program.entry, program.import_reads)
    with open(start, "wb") as file:
        pickle.dump([os.path.abspath(entry) for entry in sys.path], file)
        pickle.dump((bare, launch, sys.argv, main_name()), file)
    for descriptor in (launch.reports, launch.output, launch.requests, *launch.terminal):
        os.set_inheritable(descriptor, True)
    os.execv(sys.executable, [sys.executable, "-P", "-c", _BOOT, str(start)])


def resume(start: BinaryIO) -> NoReturn:
    with start:
        program, launch, sys.argv, script = pickle.load(start)
    # A worker pool's children would run whatever `__main__` is named after.
    name_script("__main__" if program.entry else script)
    batch = pickle.loads((launch.folder / SPEC_FILE).read_bytes())
    os.environ.update(batch.setting.variables)
    pin_sources(Project(program.root))
    imports.log.stop()
    # The driver has already shown what the import prints.
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), 1)
    with failing_batch(launch.reports, batch), second_import(program.root):
        if program.entry:
            os.chdir(program.root)
            enter(program.entry[0], Path(program.entry[1]))
        program.take_over(batch.callee)
        program.function(batch.callee)
    streams.flush_all()
    streams.redirect_output(launch.output)
    run_batch(program, launch)
