"""Advantage estimators and policy-gradient objectives, as pure functions."""
