"""The HTTP interface: middleware, routes and the web page."""
