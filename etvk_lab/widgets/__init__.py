"""Views over the public interface, for JupyterLab."""
