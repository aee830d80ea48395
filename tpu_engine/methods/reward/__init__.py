"""A Bradley-Terry reward model learns to give a pair's chosen answer the higher score."""
