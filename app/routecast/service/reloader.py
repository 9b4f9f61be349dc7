"""Keeping the store's live model loaded, warmed up and under the current closures."""

from contextlib import suppress

from irl_core.errors import NoModelError, RoutecastError
from routecast.service.closure_watcher import ClosureWatcher
from routecast.service.logs import logger
from routecast.service.polling import FileSignature, read_file_signature
from routecast.serving.closure_table import ClosureTable
from routecast.serving.closures import ClosureCache
from routecast.serving.predictor import Predictor
from routecast.settings import Settings
from routecast.storage.model_store import Store

POLL_INTERVAL_S = 0.2


class ModelReloader:
    """Follows the store. One thread calls `refresh`, and any thread may read the attributes.

    Attributes:
        predictor: The served model, or None. A request reads it once, so one version answers it.
    """

    def __init__(self, settings: Settings, store: Store) -> None:
        self.predictor: Predictor | None = None
        self._store = store
        self._allow_driver_ids = bool(settings.api_key)
        self._attempted_version: tuple[str, FileSignature] | None = None
        self._has_load_failed = False
        self._has_pointer_failed = False
        self._last_error = ""
        self._closure_watcher = ClosureWatcher(settings, store)
        self._attempted_closures: ClosureTable | None = None
        self._has_apply_failed = False

    @property
    def is_model_damaged(self) -> bool:
        """Whether the live version failed to load, or the store no longer says which is live."""
        return self._has_load_failed or self._has_pointer_failed

    @property
    def closures_error(self) -> str | None:
        """Why the closures in force are not those of the file, or None."""
        if self._has_apply_failed:
            return "the closures could not be applied; see the log"
        return self._closure_watcher.last_error

    def get_predictor(self) -> Predictor:
        """Return the served model. Raises NoModelError if there is none yet."""
        if self.predictor is None:
            raise NoModelError("no model is loaded yet")
        return self.predictor

    def refresh(self) -> None:
        """Apply changed closures, and switch to a new live version. Errors are logged."""
        for refresh_part in (self._refresh_closures, self._refresh_model):
            try:
                refresh_part()
            except RoutecastError as error:
                if str(error) != self._last_error:
                    self._last_error = str(error)
                    logger.warning("%s", error)
            except Exception:  # such as a version that loads but fails its warm-up
                logger.exception("Skipped a model or closures that can't be served")

    def _refresh_closures(self) -> None:
        predictor = self.predictor
        if predictor is None:
            return
        self._closure_watcher.poll(predictor.model.time_zone)
        if self._closure_watcher.closures is not self._attempted_closures:
            self._attempted_closures = self._closure_watcher.closures
            try:
                self._apply_closures(predictor)
            except Exception:
                self._has_apply_failed = True
                raise
        predictor.closure_cache.update_current()

    def _apply_closures(self, predictor: Predictor) -> None:
        closures = self._closure_watcher.closures
        predictor.closure_cache = ClosureCache(predictor.model, closures)
        self._attempted_closures = closures
        self._has_apply_failed = False
        if closures is not None:
            logger.info("Closures are in force", extra={"fields": predictor.closure_cache.summary})

    def _refresh_model(self) -> None:
        try:
            live_version = self._store.get_live_version()
        except RoutecastError as error:
            is_new_store = isinstance(error, NoModelError) and self.predictor is None
            self._has_pointer_failed = not is_new_store
            raise
        self._has_pointer_failed = False
        signature: FileSignature = ()
        with suppress(OSError):
            signature = read_file_signature(self._store.get_model_path(live_version))
        # The signature is part of the key, so that a repaired file is tried again.
        if (live_version, signature) == self._attempted_version:
            return
        self._attempted_version = live_version, signature
        try:
            self._switch_model(live_version)
        except Exception:
            self._has_load_failed = True
            raise

    def _switch_model(self, live_version: str) -> None:
        """If `live_version` is corrupt, keep the served model or, with none, load an older one."""
        if self.predictor is None:
            version, model = self._store.load_live()
        else:
            version = live_version
            model = self._store.load(version)
        predictor = Predictor(model, version, allow_driver_ids=self._allow_driver_ids)
        predictor.warm_up()
        self._closure_watcher.poll(model.time_zone)
        self._apply_closures(predictor)
        self._has_load_failed = version != live_version
        self.predictor = predictor
        self._last_error = ""
        logger.info("Serving model %s", version)
