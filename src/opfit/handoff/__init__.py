"""What each vendor's next command needs: one module for each, named by a target's `handoff`."""
