"""The layers' operations. Each optimised one states its speed-up and the device."""
