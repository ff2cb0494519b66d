"""`agent-sandbox-controller`: the program that runs the sandbox controllers."""
