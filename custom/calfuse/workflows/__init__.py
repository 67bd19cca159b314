"""What each command does around its engine. The configs call these."""
