"""What a contract says. Nothing here knows a tensor."""
