"""Checks PEER_BIN, and downloads what the tests need while there is still a network."""

import sys

from hyperfed.errors import HyperfedError
from hyperfed_sandbox import members
from hyperfed_services.runtime.programs import find_programs
from tests.peers import programs

try:
    programs.check(programs.FOLDER)
    find_programs(*members.PROGRAMS, "kube-scheduler", "kubectl", "helm", "etcdctl")
except HyperfedError as error:
    sys.exit(str(error))
