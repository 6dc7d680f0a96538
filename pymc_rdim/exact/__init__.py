"""All that runs in a kept draw. Only this, and a density's own two methods, can make one wrong."""
