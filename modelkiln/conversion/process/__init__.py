"""The launcher, and the confined process that it forks for each step."""
