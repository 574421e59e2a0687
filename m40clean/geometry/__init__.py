"""Pure array functions on clouds and meshes."""
