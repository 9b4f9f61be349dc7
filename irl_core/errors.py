"""Errors that a user can cause. Each message says what to change."""


class RoutecastError(Exception):
    """The base class of all errors that are shown without a traceback."""


class InputError(RoutecastError):
    """A file or a value is invalid or unreadable."""


class TooBigError(InputError):
    """The input exceeds a documented limit."""


class NoSegmentError(RoutecastError):
    """A point is too far from any road, or a segment id is unknown."""


class NoMatchError(RoutecastError):
    """A trace matches no route on the map."""


class NoRouteError(RoutecastError):
    """No legal route connects the waypoints."""


class NoModelError(RoutecastError):
    """The store holds no usable model."""


class DivergenceError(RoutecastError):
    """A cycle's cost is so low that the partition function, a sum over all walks, is infinite."""


class ClusterError(InputError):
    """The cluster has no worker. Unlike other input errors, it says nothing about a file."""
