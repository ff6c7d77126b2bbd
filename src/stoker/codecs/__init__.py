"""Decodes chunks, compressed streams and images, with codecs from other libraries."""
