"""Noting the shapes that calls take and give, in bounded memory."""
