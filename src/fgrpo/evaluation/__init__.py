"""What a policy can solve."""
