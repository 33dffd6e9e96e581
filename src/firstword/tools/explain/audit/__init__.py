"""What each part of a prompt costs, what defeats the prefix cache, and what can go."""
