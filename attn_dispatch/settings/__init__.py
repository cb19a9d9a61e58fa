"""What the user has set: `configure`, the environment, the config file and `use_backend`."""
