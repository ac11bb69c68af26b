"""What the agent knows of the member besides jobs: nodes, dependencies and admission."""
