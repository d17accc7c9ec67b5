"""Shows that a plan does what its operations mean. It works out every address itself, and trusts no planner."""
