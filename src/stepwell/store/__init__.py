"""The store's format: objects, values, results, journals and step folders."""
