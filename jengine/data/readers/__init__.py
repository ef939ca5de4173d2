"""Readers that index a file once, and then give any of its rows as a dict."""
