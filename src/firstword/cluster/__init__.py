"""A fleet of replicas on Ray Serve, behind a gateway that speaks as one server does.

client -> gateway -> relay -> Ray Serve (router) -> replica -> the server's own routes
"""
