from tests.support.store_fixtures import (  # noqa: F401
    any_deployment,
    instant_training,
    tiny_deployment,
    tiny_model,
)
