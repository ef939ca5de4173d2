"""Files to chats to Datums."""
