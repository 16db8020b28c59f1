"""What Responses and Messages share: a reply is a list of typed blocks, and comes back as such in history."""
