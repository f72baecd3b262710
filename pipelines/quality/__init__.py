"""Quality checks, their typed findings, and the policy that says what a finding does."""
