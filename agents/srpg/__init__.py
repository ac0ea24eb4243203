"""Secondary Reinforcers Policy Gradient: steer the mix of cheap stimuli, and search over that mix."""
