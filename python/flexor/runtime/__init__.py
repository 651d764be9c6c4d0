"""What Loop and the integrations share: the agent, process groups, the data plan, and a session of training."""
