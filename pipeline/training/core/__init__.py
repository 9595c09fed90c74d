"""The native core: C that trains dense networks and grows trees, and the loading of its builds."""
