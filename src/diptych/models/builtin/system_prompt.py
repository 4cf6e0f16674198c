unified_system_prompt_en = "You draw shapes."
t2i_system_prompt_en_vanilla = "Draw."
t2i_system_prompt_en_recaption = "Describe, then draw."
t2i_system_prompt_en_think_recaption = "Think, then draw."
