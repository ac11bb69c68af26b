"""Runs `hyperfed` as in a pod: entrypoint.py VARIABLES.json ARGUMENT...

The service account's files are beside VARIABLES.json, since only root could put them in /var/run.
"""

import json
import os
import sys
from pathlib import Path

from kubernetes.aio.config import incluster_config

from hyperfed_agent import agent
from hyperfed_cli.main import main

if __name__ == "__main__":
    variables = Path(sys.argv.pop(1))
    os.environ |= json.loads(variables.read_text())
    account = variables.parent / "volumes" / "account"
    incluster_config.SERVICE_TOKEN_FILENAME = str(account / "token")
    incluster_config.SERVICE_CERT_FILENAME = str(account / "ca.crt")
    agent.POD_NAMESPACE_FILE = account / "namespace"
    main()
