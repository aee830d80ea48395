"""This package lists a store's runs, makes one the champion, and publishes it on the Hub."""
