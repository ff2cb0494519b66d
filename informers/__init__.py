"""Shared, indexed, in-memory copies of API objects, kept current by list and watch."""

from informers.factory import InformerFactory
from informers.informer import Change, Informer, Scope
from informers.store import Index, Store

__all__ = ["Change", "Index", "Informer", "InformerFactory", "Scope", "Store"]
