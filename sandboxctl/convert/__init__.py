"""Rewrite v1alpha1 manifests as v1beta1."""
