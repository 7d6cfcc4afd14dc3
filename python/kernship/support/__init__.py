"""General utilities: logging, settings, files, the cache, patching, trees and GPU models."""
