"""The nightly job, which retrains a store from newly delivered files. See docs/operations.md."""
