"""The book of this job's room on a node: blocks, inodes and memory."""

from milkweed.store.room.book import Book

__all__ = ["Book", "allowance", "reservations"]
