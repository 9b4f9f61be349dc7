"""Online map matching: the same HMM, advanced a few fixes at a time from a state of fixed size."""
